"""Say how each known kind of server differs from OpenAI's, in one class for each."""
