"""The client of the store. Its public names are those that `trainer` exports."""
