"""The methods: plain functions from a problem to a solution."""
