"""What two or more guards need. No guard imports another."""
