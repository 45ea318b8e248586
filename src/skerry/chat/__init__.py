"""Messages to tokens and back: chat templates, thinking, tool calls and images.

To the model: `messages` brings a chat to one shape, `rendering` makes its text and tokens, and `transcript` puts back
the ids that were sampled for earlier replies.

From the model: `replies` decodes what it sampled, and `tool_calls` reads the calls in that.
"""
