"""The client for LLM servers: prompts, arrivals, connections, and the loop that times replies."""
