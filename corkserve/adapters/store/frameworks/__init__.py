"""One module for each library. None imports its library before a model is saved or loaded."""
