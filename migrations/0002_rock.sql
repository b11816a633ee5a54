-- The catalogue of environments. `owner` is a key's name, or empty for the entries that every key sees.
CREATE TABLE environments (
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (owner, name)
);

-- ROCK's clients expect this entry.
INSERT INTO environments VALUES ('', 'EnvhubDefaultDockerImage', 0, 0,
    '{"name": "EnvhubDefaultDockerImage", "image": "python:3.11", "author": "ENVHUB", "description": "The default image", "tags": ["default", "system", "envhub"], "extra": {}}');

-- Each sandbox's latest push to a registry.
CREATE TABLE commits (
    sandbox_id TEXT PRIMARY KEY REFERENCES sandboxes (id),
    record TEXT NOT NULL
);
