"""Messages to tokens and back: chat templates, thinking, tool calls and images."""
