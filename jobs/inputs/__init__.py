"""From a user's file to a queued job: reading, templates, validation, sharding and submission."""
