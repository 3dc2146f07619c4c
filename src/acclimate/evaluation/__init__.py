"""Did an adapter help? What is observed of a domain, and what is concluded from it."""
