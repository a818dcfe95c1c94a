"""Methods: recipes that turn a family into an agent."""
