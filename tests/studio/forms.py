"""Fills in a form as a browser would."""

from quoral.core.answer_schemas import answer_schema
from quoral.core.encoding.codec import codec_for
from quoral.studio.form import Form


def every_field(field, trail=()):
    yield trail, field
    for part in field.parts:
        yield from every_field(part, (*trail, part.label))


def submission(form, typed):
    """What a browser sends: the form as shown, changed by `typed`, whose keys are labels joined by `/`."""
    sent = []
    for trail, field in every_field(form.root):
        given = typed.get("/".join(trail))
        if form.is_emptied(field) or "/".join((*trail, "empty")) in typed:
            sent.append((f"{field.name}.empty", "on"))
        if field.kind in ("choice", "several"):
            picked = [
                part
                for part in field.parts
                if (form.is_chosen(field, part) if given is None else part.label in given.split("+"))
            ]
            sent += [(field.name, part.name) for part in picked]
        elif field.kind not in ("fixed", "object"):
            sent.append((field.name, form.text(field).replace("\n", "\r\n") if given is None else given))
    return sent


def filled(form, typed):
    form.fill(submission(form, typed))
    return form


def form_for(annotation, typed, *, as_json=False):
    return filled(Form(answer_schema(codec_for(annotation)), as_json=as_json), typed)


def answer(annotation, typed):
    return form_for(annotation, typed).answer()


async def send(client, pause, typed, **query):
    data = {}
    for name, text in submission(Form(pause.schema), typed):
        data.setdefault(name, []).append(text)
    return await client.post("pause", params={"id": pause.id, **query}, data=data)
