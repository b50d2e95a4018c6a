"""What the algorithms share: networks, running statistics, and ways to run them side by side."""
