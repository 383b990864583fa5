"""How one of the vendor's operators is declared. CONTRIBUTING.md has the recipe."""
