"""What both backends share of training: the recipe, packs, the optimiser's numbers and saved runs."""
