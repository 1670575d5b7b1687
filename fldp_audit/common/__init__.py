"""What every layer needs: errors, JSON, files that are whole, and progress."""
