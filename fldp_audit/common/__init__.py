"""What every layer needs: errors, JSON, atomic files, locks and progress."""
