FROM debian-test:12
ARG DEBIAN_FRONTEND=noninteractive
RUN useradd --create-home --shell /bin/bash nonroot
COPY ./scripts/setup.sh /root/
RUN sed -i -e 's/\r$//' /root/setup.sh && /bin/bash /root/setup.sh
COPY src/ tests/ pyproject.toml /testbed/
WORKDIR /testbed
RUN echo "source /opt/env/bin/activate testbed" >> /root/.bashrc
