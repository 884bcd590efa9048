"""One run's life: from a user's choices to a record, and back to a trained model."""
