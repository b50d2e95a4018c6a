"""What the store can say of itself and of its data."""
