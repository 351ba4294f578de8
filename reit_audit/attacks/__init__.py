"""The attacks, and the catalogue that names them."""
