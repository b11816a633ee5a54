FROM debian-test:12
LABEL difficulty="medium" category=file-operations
ENV DEBIAN_FRONTEND=noninteractive TZ=Etc/UTC
WORKDIR /app
COPY tests/data /app/data
RUN mkdir -p /logs/verifier /logs/agent && chmod 1777 /logs/*
CMD ["bash"]
