"""The server's side of FedAvg, and the messages that it exchanges with sites. No row is in reach."""
