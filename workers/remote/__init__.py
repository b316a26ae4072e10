"""Another engine under our jobs: any server that speaks OpenAI's API."""
