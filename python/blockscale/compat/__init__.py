"""Stand-ins for other libraries, and plug-ins for serving engines."""
