"""Recipes: the roles, training stages and objectives of each system."""
