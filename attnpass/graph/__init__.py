"""Reading and editing a Dynamo graph. Nothing here knows about attention."""
