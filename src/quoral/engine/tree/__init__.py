"""An execution among its ancestors and children."""
