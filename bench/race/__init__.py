"""stopline against other CPU servers."""
