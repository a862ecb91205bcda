"""Choose each matrix's scheme, and turn its weights into integers."""
