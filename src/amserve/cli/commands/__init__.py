"""One module for each group of `amserve` subcommands."""
