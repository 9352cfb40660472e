"""The static site. Its links are relative and it fetches nothing, so it works from a folder or under any address."""
