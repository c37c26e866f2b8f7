"""The TQC loss and the target network update."""
