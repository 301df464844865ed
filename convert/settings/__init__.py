"""How a setting of a model is declared, validated, read and written."""
