"""`python -m bench.race` compares stopline with a *peer*, which is llama-server or OpenVINO GenAI, on a CPU."""
