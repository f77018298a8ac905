"""What every other part stands on: errors, file formats, and the catalogue of machines and variables."""
