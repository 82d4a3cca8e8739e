"""What the studio and the HTTP server share."""
