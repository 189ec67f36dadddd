"""What a call needs: programs bound to devices, and timeouts."""
