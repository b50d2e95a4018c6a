"""PPO split into actors and a learner, which meet only in the store."""
