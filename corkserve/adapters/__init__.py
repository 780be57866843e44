"""Front doors for code and models that were written for other servers."""
