"""Tables, the site and exports, from boards."""
