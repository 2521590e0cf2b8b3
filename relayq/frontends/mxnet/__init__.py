"""MXNet and Gluon."""
