"""BatchNorm's running statistics, which must be those of the weights that will be used."""
