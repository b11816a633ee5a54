apiVersion: v2
name: sandgate
description: One gateway in front of every sandbox that a team's AI agents use.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
