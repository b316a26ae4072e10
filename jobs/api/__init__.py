"""Keep what the HTTP API stores: uploads, batches, direct requests and the page's drafts."""
