"""Whether a new result is worse than an old one. It reads stored figures only."""
