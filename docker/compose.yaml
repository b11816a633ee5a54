# The gateway and Postgres on one machine, with sandboxes in a cluster. See docs/helm.md.
name: sandgate

services:
  gateway:
    build: {context: .., dockerfile: docker/Dockerfile}
    image: sandgate
    environment:
      DATABASE_URL: postgres://sandgate@postgres/sandgate
      PGPASSWORD: &password ${POSTGRES_PASSWORD:?choose a password for Postgres}
      SANDGATE_ADMIN_KEY: ${SANDGATE_ADMIN_KEY:?choose the first admin key}
      SANDGATE_BACKEND: kubernetes
      KUBECONFIG: /run/secrets/kubeconfig
    secrets: [kubeconfig]
    ports: ["127.0.0.1:8080:8080"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 40s
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: sandgate
      POSTGRES_PASSWORD: *password
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=sandgate]
      interval: 2s
      retries: 30
    restart: unless-stopped

secrets:
  kubeconfig: {environment: KUBECONFIG_TEXT}

volumes:
  postgres:
