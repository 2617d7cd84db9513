"""Who made a dataset, and on what terms it may be used."""

from ssl3d.data.info import DatasetInfo

_SHAPENET = "ShapeNet's terms: non-commercial research and education, after registration"
PUBLISHED = {
    ("ModelNet", "the ModelNet40"): ("Wu et al., CVPR 2015", "Academic research only"),
    ("ShapeNet55",): ("Chang et al., 2015", _SHAPENET),
    ("ShapeNetPart",): ("Yi et al., SIGGRAPH Asia 2016", _SHAPENET),
    ("DensePoint",): ("Cao and Nagao, MMM 2019", _SHAPENET),
    ("ScanObjectNN",): ("Uy et al., ICCV 2019", "A terms-of-use form"),
    ("ScanNet",): ("Dai et al., CVPR 2017", "A signed agreement; non-commercial research and education"),
    ("SimpleShape",): ("Sipiran et al., SHREC 2023", "See its repository"),
}
"""The credit and the terms, by how a distribution's title starts."""


def source_and_terms(data: DatasetInfo) -> tuple[str, str]:
    """Return what a dataset that is no mixture was made from, and its terms."""
    if generator := data.origin.get("generator"):
        return f"Shapes from the generator {generator['name']}", "No third party's data"
    for titles, (credit, terms) in PUBLISHED.items():
        if data.comes_from(*titles):
            return f"{data.origin['distribution']}; {credit}", terms
    return "Files that the model's author packed", "Not known: ask the author"
