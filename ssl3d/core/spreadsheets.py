"""Users' text in CSV files."""


def as_text(cell: str) -> str:
    """What a spreadsheet would run as a formula gets a leading apostrophe."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
