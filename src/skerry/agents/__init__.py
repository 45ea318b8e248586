"""What users write against: rewards and sessions."""
