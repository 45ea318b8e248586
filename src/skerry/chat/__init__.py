"""Messages to tokens and back: chat templates, thinking, tool calls and images.

format.py is the way in. It writes prompts and reads replies, with the help of these:

traits.py       what a template does, found by rendering known chats
history.py      a chat in the form that a template takes
rendering.py    the template and the tokenizer
thinking.py     how each family sets its thinking apart
tool_calls.py   how each family writes tool calls, of which call_reader.py chooses one

transcript.py puts the ids that were sampled back into later prompts, and demonstrations.py makes episodes for SFT.
"""
