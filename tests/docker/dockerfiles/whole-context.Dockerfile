FROM debian-test:12
WORKDIR /workspace
COPY . .
