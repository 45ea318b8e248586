"""An HTTP front for sessions, in the shapes of OpenAI's and Anthropic's APIs."""
