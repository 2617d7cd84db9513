"""Shapes in memory, whatever their source: their triangles, their strays, and the clouds drawn from them."""
