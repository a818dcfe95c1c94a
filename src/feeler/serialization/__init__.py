"""The stored formats of agents and runs, and the migrations between them."""
