"""Adapters for other libraries, in the modules `sklearn`, `river` and `langchain`.

Each module requires the extra of the same name. Users pickle the estimators of the first two, so
their module paths, class names and instance attribute names are a stored format.
"""
